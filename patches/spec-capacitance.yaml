# The capacitance recurrence inserted along the sequence, after attention. It changes nothing until it is trained.
version: 3
mixer: capacitance
insert: sequence
targets: [attention]  # beside the part that mixes tokens
