"""Images, masks and other maps, from their files' bytes."""
