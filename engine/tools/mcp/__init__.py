"""The Model Context Protocol client: a connection pool, connections and their transports."""
