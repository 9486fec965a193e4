"""The DataModules that Lightning sees: the base of every family's, and mixtures."""
