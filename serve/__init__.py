"""An HTTP server for a jgdn engine. app.py starts it, service.py holds the routes, and api/ speaks each dialect."""
