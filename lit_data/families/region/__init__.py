"""Region distillation: images with region crops, from COCO, LVIS and LLaVA files."""
