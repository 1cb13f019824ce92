"""Device building blocks. Private: the only home of inline PTX and the DSL's private imports."""
