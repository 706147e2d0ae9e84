# The job of NeMo's prepare_energon_dataset.py: the Smithsonian's butterflies, for a Cosmos DiT.
# t5-11b is a download of about 45 GB, and wants a GPU. For a first look, name google-t5/t5-small and dct.
# Tested against a local server and small models of the same kinds; not run on the real data and weights.
name: butterflies
source:
  path: hf://datasets/huggan/smithsonian_butterflies_subset/data/train-00000-of-00001.parquet
  media: image_url
  caption: name
output: ../out/butterflies
samples_per_shard: 250
validation: 0.05                 # NeMo needs a `val` split
media:
  short_side: 512
text_encoder:
  model: google-t5/t5-11b
video_encoder:
  model: nvidia/Cosmos-0.1-Tokenizer-CV4x8x8   # if the hub says that it is gated, accept its terms and set HF_TOKEN
layout: nemo
