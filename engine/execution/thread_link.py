"""Runs a later stage in a thread of the worker. The kernels release the interpreter's lock, so stages run at once."""

from concurrent.futures import Future, ThreadPoolExecutor

from engine.execution.stage_server import StageServer


class ThreadLink:
    """The `StageLink` to a stage in this process."""

    where = "in the worker"

    def __init__(self, server: StageServer) -> None:
        self.server = server
        self._thread = ThreadPoolExecutor(1, "stage")

    def send(self, order: bytes, rows: object = None) -> Future[bytes]:
        return self._thread.submit(self._obey, order, rows)

    def relay(self, order: bytes, rows: object) -> Future[bytes]:
        return self.send(order, rows)

    def ask(self, query: bytes) -> Future[bytes]:
        answer = Future[bytes]()
        answer.set_result(self.server.answer(query))
        return answer

    def _obey(self, order: bytes, rows: object) -> bytes:
        if isinstance(rows, Future):
            rows = rows.result()
        assert rows is None or isinstance(rows, bytes)
        return self.server.obey(order, rows)
