kind: checkpoint
