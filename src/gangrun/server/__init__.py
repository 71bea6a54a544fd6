"""The API, the agents' connections and storage: feeds the core and carries out its effects."""
