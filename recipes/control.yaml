# Pictures, captions and hints, as for ControlNet. It needs no model. See docs/control.md.
# From the repository's root, `mm-assets demo --task control --no-build` draws the source into demo-control/.
name: demo_control
task: control
source:
  path: ../demo-control/source/rows.csv
  key: id
  hint: hint                     # edges, depth or a pose: it gets the picture's size and crop, and is stored as PNG
  # For a file of lines such as {"source": "source/0.png", "target": "target/0.png", "prompt": "..."}:
  #   path: /data/fill50k/prompt.json
  #   media: target
  #   hint: source
  #   caption: prompt
output: ../demo-control/out
samples_per_shard: 16            # some thousands for a real dataset
validation: 0.1
media:
  short_side: 224                # 512 for Stable Diffusion
