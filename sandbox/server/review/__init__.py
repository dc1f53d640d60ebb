"""What a person reviews over HTTP: requests that wait, a workspace's timeline, and the audit log.

    inbox.py            the requests of all workspaces, and answering them
    timeline_routes.py  a workspace's history, its net diff, and rewinding it
    audit_search.py     calls on record, across workspaces
    views.py            those things as the page shows them, with all of an agent's text escaped
    page_files.py       the page's own files, which are in `page/`, and the headers that confine it
    webhook.py          tells a chat or a pager that a request waits
    personal.py         `sandbox ui`: all of the above for one person's own workspaces

Everything is read from what is stored on disk, so it does not matter which process makes the calls.
"""

from sandbox.server.review import audit_search, inbox, page_files, timeline_routes

routers = [inbox.router, timeline_routes.router, audit_search.router, page_files.router]
