"""uvicorn, the guards, bodies, replies, errors and the request log."""
