"""What a model is asked to write about, so that it can be calibrated with no data. The kinds of text take turns."""

# Each is put into the model's chat template.
QUESTIONS = (
    "A baker packs 156 rolls in bags of 12 and sells each bag for $4. How much does she earn? Show your steps.",
    "Write a Python class for a queue with a fixed capacity.",
    "What caused the fall of the Western Roman Empire?",
    "Find all real x with x^2 - 5x + 6 = 0, and put the answer in \\boxed{}.",
    "Tom is 3 times as old as Ana, and together they are 48. How old will Tom be in 5 years?",
    "Write a friendly email that asks a neighbour to water my plants.",
    "Explain what this does: SELECT city, COUNT(*) FROM users GROUP BY city;",
    "A tank holds 240 liters and loses 15% each day. How much is left after two days?",
)

# Each is continued as plain text.
OPENINGS = (
    "Question: A farmer has 18 cows and buys 7 more each month. How many has he after 4 months?\nAnswer: He buys",
    "The rain had not stopped for three days when Marta finally",
    'import os\nimport json\n\n\ndef load_records(path):\n    """',
    "Lena earns $14 an hour and works 35 hours a week. She saves a quarter of her pay. How much does she save?\n"
    "She earns 14*35=$<<14*35=490>>490 a week.\nSo she saves 490/4=$<<",
    "Photosynthesis is the process by which",
    "#include <stdio.h>\n\nint main(int argc, char **argv) {\n    int",
    "Theorem. Let $f$ be continuous on $[a, b]$. Then",
    "LONDON (Monday) - The government announced that",
    "There are 28 students in a class, and 3/4 of them ride the bus. How many walk?\n"
    "First find how many ride: 28 students * 3/4 = <<28*3/4=21>>21 students\nThen",
    "function debounce(callback, delay) {\n  let",
    '"I told you not to open it," he said. "Now',
    "Sam bought 5 shirts at $12.50 each and paid with a $100 bill. What was his change?\nThe shirts cost",
    "In 1848, a series of revolutions",
    "class Node:\n    def __init__(self, value):\n        self.",
    "To evaluate $\\int_0^1 x e^{2x} \\, dx$, we",
    "Ingredients:\n- 2 cups of flour\n-",
    "A car travels 45 miles in 50 minutes, and then twice as far in 2 hours. In total it travels",
    "La ciudad de Sevilla es conocida por",
    "def merge_sort(items):\n    if",
    "If a recipe for 6 people needs 450 grams of rice, how much is needed for 10?\nStep 1:",
    "Doctors recommend that patients with high blood pressure",
    "## Installation\n\nRun the following command:\n\n```bash\n",
    "Jo read 24 pages on Monday and half as many on Tuesday. Her book has 120 pages. How many are left?\nShe read",
    "Many people believe that a good life requires",
)
