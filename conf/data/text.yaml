_target_: byte_data.ByteData
path: null # a text or JSON Lines file, or a folder; null is the reference text that ships with Python
sequence_length: 128
batch_size: 4 # samples per rank
validation_share: 0.05
field: text # the key that holds the text of a JSON record
encoding: utf-8 # the encoding of files that have no byte-order mark
seed: ${seed}
