"""What every family shares: plans, seeding, the dataset base, the loader, the DataModule base."""
