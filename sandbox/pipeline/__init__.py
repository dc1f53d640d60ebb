"""The one pipeline, and the only place that joins the packages below it. Start reading at `call.py`."""
