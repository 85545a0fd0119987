_target_: nets.Net
width: 3
