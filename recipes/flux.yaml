# For fine-tuning FLUX. Needs `pip install '.[diffusers]'` in the clone and a login to the hub, and wants a GPU.
# Tested on a small pipeline of the same layout; not run on the real weights.
name: flux
model: black-forest-labs/FLUX.1-dev
source: {path: ../data/flux}     # your pictures, each beside its caption: cat.jpg and cat.txt. Or name a table.
output: ../out/flux
samples_per_shard: 200           # about 1 GB
media: {buckets: {pixels: 1048576}}
