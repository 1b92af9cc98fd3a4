# A Sprugnoli mixer inserted along the sequence, after each attention and MLP. It changes nothing until it is trained.
version: 3
mixer: sprugnoli
insert: sequence
