module pcgmlm

go 1.19
