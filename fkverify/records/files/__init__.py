"""Users' files and import paths: reading them with errors that name the cause, and writing them whole."""
