"""What the families share: arguments, precision, derivatives, sharding and the dispatcher."""
