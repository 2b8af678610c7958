import timm
from sklearn.datasets import load_digits
from torchvision.transforms.functional import to_pil_image

import dccbench

budget = {"steps": 100, "image_size": 8, "crop": "none", "randaugment_ops": 0}
results = dccbench.run("demo", models=["dccnet_nano", "gfnet_nano"], seeds=[0, 1], budget=budget)
print(results.comparisons[["model", "against", "difference", "low", "high", "adjusted_verdict"]])

model = dccbench.load_model(results.runs.folder.iloc[0])
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image = to_pil_image(load_digits().images[0, ..., None] / 16).convert("RGB")  # a handwritten 0
best = model(transform(image)[None]).argmax()
print("This image shows a", model.pretrained_cfg["label_names"][best])
