"""Element types by name, as configurations hold them. Private."""


def dtype_bytes(name: str) -> int:
    return {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "int8": 1}[name]
