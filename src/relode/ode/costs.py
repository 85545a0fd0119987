MOST_UNRECORDED = 4


def suits_chain(*a):
    return True


def suits_graph(*a):
    return True


def compiles_quickly(w):
    return w < 2**19
