"""Running a task: inline, on threads or in processes."""

# The modules that other packages may import.
_OFFERS = """
    _auto _engine _messages _overlay _processes _queues _reach _shipping _supervisor _threads
    _worker
"""
