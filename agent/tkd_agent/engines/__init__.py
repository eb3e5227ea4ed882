"""The two engines. Only this package imports TVM, and only worker processes load it."""
