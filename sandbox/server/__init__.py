"""`sandbox serve`: sandboxes over HTTP. It needs the `server` extra, but for `tokens.py`.

Read `authentication.py` and `app.py` first: what every request passes before it reaches a route.
"""
