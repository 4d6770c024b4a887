"""The error that a client sees. Each protocol gives it its own shape."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code


def unsupported(param: str, what: str | None = None) -> ApiError:
    return ApiError(400, f"{what or repr(param)} is not supported by this server.", param, "unsupported_parameter")
