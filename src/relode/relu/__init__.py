"""ReLU nets with hand-set weights and known error."""
