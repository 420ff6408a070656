"""Media files on a worker: fetching them, keeping them, and finding them by id or URL."""
