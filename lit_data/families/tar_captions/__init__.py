"""Bucketed tar captions: images, video clips and edit pairs in tars, described by TSVs."""
