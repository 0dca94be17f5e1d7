"""All that knows Ray: its cluster, the application's shape, and the routing. serve/deployments.py is what it runs."""
