"""Plans say which records make up each batch. They touch no pixels."""
