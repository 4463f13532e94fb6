"""Answer a question from the folder that `qlora.py` wrote. This needs onnxruntime-genai alone.

python answer.py [FOLDER] [QUESTION]
"""

import argparse
import json

import onnxruntime_genai as genai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="outputs/forge-chat")
parser.add_argument("question", nargs="?", default="When is the forge lit?")
arguments = parser.parse_args()

model = genai.Model(arguments.folder)
tokenizer = genai.Tokenizer(model)
chat = json.dumps([{"role": "user", "content": arguments.question}])
prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=len(prompt) + 40)
generator = genai.Generator(model, parameters)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
