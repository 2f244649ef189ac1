"""The strategies: one small file each, over one base."""
