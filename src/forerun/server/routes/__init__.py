"""What each route does, given the service and a request."""
