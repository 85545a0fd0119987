kind: direct
