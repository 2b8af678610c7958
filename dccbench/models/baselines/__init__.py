"""The baselines that timm lacks, one file a network."""
