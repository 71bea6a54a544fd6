"""The dashboard: its static pages, and the routes that only it needs."""
