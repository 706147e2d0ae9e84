# For fine-tuning Wan 2.1 image to video. Needs `pip install '.[diffusers]'` in the clone, and wants a GPU.
# Tested on a small pipeline of the same layout; not run on the real weights.
name: wan-i2v
model: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
source: {path: ../data/wan}      # your videos, each beside its caption: surf.mp4 and surf.txt. Or name a table.
output: ../out/wan-i2v
samples_per_shard: 100           # about 1 GB
media: {size: [832, 480], frames: [33, 49, 81], fps: 16}
