"""`gang launch`: a gang on an allocation that something else made, with its main node as the server."""
