_target_: nets.Lit
width: 3
