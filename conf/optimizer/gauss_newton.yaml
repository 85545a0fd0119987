kind: gauss_newton
