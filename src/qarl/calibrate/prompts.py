"""What a model is asked to write about, so that it can be calibrated with no data. Half of it is maths."""

# Each is put into the model's chat template.
QUESTIONS = (
    "A baker packs 156 rolls in bags of 12 and sells each bag for $4. How much does she earn? Show your steps.",
    "Write a Python class for a queue with a fixed capacity.",
    "Mia has 45 stickers. She gives 8 to each of 3 friends and buys 12 more. How many has she now?",
    "What caused the fall of the Western Roman Empire?",
    "A hall has 14 rows of 20 seats, and 3/5 of them are taken. Tickets cost $9. How much was paid in all?",
    "Find all real x with x^2 - 5x + 6 = 0, and put the answer in \\boxed{}.",
    "Tom is 3 times as old as Ana, and together they are 48. How old will Tom be in 5 years?",
    "Ben runs 4 miles a day on weekdays and twice as far on Saturday. How far does he run in 6 weeks?",
    "Write a friendly email that asks a neighbour to water my plants.",
    "Summarize how vaccines work, in three sentences.",
    "Explain what this does: SELECT city, COUNT(*) FROM users GROUP BY city;",
    "A tank holds 240 liters and loses 15% each day. How much is left after two days?",
)

# Each is continued as plain text.
OPENINGS = (
    "Question: A farmer has 18 cows and buys 7 more each month. How many has he after 4 months?\nAnswer: He buys",
    "The rain had not stopped for three days when Marta finally",
    "Carla has 3 boxes of 16 cookies. Her brother eats 12. She shares the rest among 4 friends. "
    "How many does each get?\n"
    "Carla starts with 3 x 16 = 48 cookies.\n"
    "After",
    'import os\nimport json\n\n\ndef load_records(path):\n    """',
    "Lena earns $14 an hour and works 35 hours a week. She saves a quarter of her pay. How much does she save?\n"
    "She earns 14*35=$<<14*35=490>>490 a week.\n"
    "So she saves 490/4=$<<",
    "A phone costs $600 and is sold at 20% off. Mark pays in 8 equal parts. How much is each?\n"
    "The discount is 600*.2=$<<600*.2=120>>120\n"
    "So the phone costs",
    "Photosynthesis is the process by which",
    "#include <stdio.h>\n\nint main(int argc, char **argv) {\n    int",
    "The committee met again in the spring. Its report, which",
    "Theorem. Let $f$ be continuous on $[a, b]$. Then",
    "LONDON (Monday) - The government announced that",
    "Dan is 5 years older than Eve, who is twice as old as Kim. Their ages add up to 55. How old is Kim?\n"
    "Let x be Kim's age. Then Eve is 2x and",
    "There are 28 students in a class, and 3/4 of them ride the bus. How many walk?\n"
    "First find how many ride: 28 students * 3/4 = <<28*3/4=21>>21 students\n"
    "Then",
    "function debounce(callback, delay) {\n  let",
    "It takes 15 minutes to paint a chair and 40 to paint a table. How many hours do 8 chairs and 3 tables take?\n"
    "The chairs take 8 chairs * 15 minutes/chair = <<8*15=120>>120 minutes.\n"
    "The",
    '"I told you not to open it," he said. "Now',
    "Sam bought 5 shirts at $12.50 each and paid with a $100 bill. What was his change?\nThe shirts cost",
    "def test_parse_date():\n    result =",
    "In 1848, a series of revolutions",
    "class Node:\n    def __init__(self, value):\n        self.",
    "A zoo has 60 birds. A third are parrots, and there are 7 fewer owls than parrots. How many are neither?\n"
    "There are 60 / 3 = 20 parrots.\n"
    "There are",
    "To evaluate $\\int_0^1 x e^{2x} \\, dx$, we",
    "Ingredients:\n- 2 cups of flour\n-",
    "Nora had $80. She spent $23 on food and $17 on a gift. What is left?\n"
    "She spent 23 + 17 = <<23+17=40>>40 dollars.\n"
    "She has 80 - 40 = <<80-40=40>>40 dollars left.\n"
    "#### 40\n"
    "\n"
    "Paul",
    "A car travels 45 miles in 50 minutes, and then twice as far in 2 hours. In total it travels",
    "La ciudad de Sevilla es conocida por",
    "An operating system keeps track of each process by",
    "def merge_sort(items):\n    if",
    "If a recipe for 6 people needs 450 grams of rice, how much is needed for 10?\nStep 1:",
    "A garden yields 9 pounds of tomatoes a week for 12 weeks. "
    "They sell for $2.50 a pound, and seeds cost $30. What is the profit?\n"
    "The total harvest is",
    "Doctors recommend that patients with high blood pressure",
    "## Installation\n\nRun the following command:\n\n```bash\n",
    "In the first game a team scored 36 points, and in the second 50% more. What was its average?\n"
    "In the second game, it scored 36 +",
    "Jo read 24 pages on Monday and half as many on Tuesday. Her book has 120 pages. How many are left?\nShe read",
    "Many people believe that a good life requires",
    "Amy drinks 2 cups of tea every day, and a box makes 28 cups. How many boxes does she need for 10 weeks?\n"
    "In one week, Amy drinks 2*7=<<2*7=14>>14 cups.\n"
    "In",
)
