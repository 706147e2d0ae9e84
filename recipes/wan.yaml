# Latents and embeddings for fine-tuning Wan 2.1 T2V 1.3B.
# Needs `pip install '.[diffusers]'` in the clone, and wants a GPU.
# Tested against a local server and a small pipeline of the same layout; not run on the real weights.
name: wan
source:
  path: ../data/wan              # your videos, each beside its caption: surf.mp4 and surf.txt. Or name a table.
output: ../out/wan
samples_per_shard: 200           # about 1 GB
validation: 0.02
media:
  size: [832, 480]
  frames: 81
  min_frames: 81                 # one shape for all clips
  fps: 16
  # clips: true                  # every window of a long video, and not only its first
filters:
  duration: [5.04, null]         # a shorter video cannot give 81 frames; filtered, it does not count as faulty
captions:
  clean: wan                     # what the pipeline does to a prompt at inference
text_encoder:
  model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers   # only text_encoder/ and tokenizer/ are downloaded
  max_tokens: 512
video_encoder:
  model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers   # only vae/
  normalize: true                # Wan's trainers expect (z - latents_mean) / latents_std
layout: plain
