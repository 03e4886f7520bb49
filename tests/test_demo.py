import re

import matplotlib.image

from jaxmask import demo


def test_the_demo_learns_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main()
    printed = capsys.readouterr().out
    assert float(re.search(r"accuracy +([\d.]+)%", printed)[1]) >= 95
    assert "27,136 stored, 84,480 if dense" in printed
    assert matplotlib.image.imread(demo.PICTURE).std() > 0
