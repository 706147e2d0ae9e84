# The dataset of `mm-assets demo`: 48 drawn pictures and clips, through the real t5-small.
# From the repository's root, `mm-assets demo --no-build` draws the source into demo/.
name: demo
task: diffusion
source:
  path: ../demo/source/rows.csv
  key: id
  keep: [aesthetic_score]
output: ../demo/out
samples_per_shard: 16
validation: 0.1
media:
  short_side: 128
  frames: 17
text_encoder:
  model: google-t5/t5-small
video_encoder:
  model: dct                     # needs no weights, and gives the shapes of Cosmos CV4x8x8
