"""One folder for each operation that has more than one implementation.

`reference.py` is the formula, `rule.py` its derivative, `cpu.py` and `xla.py` its schedules, and
`examples.py` the calls on which the tests, `jaxmask.check` and the benchmarks compare them.
"""
