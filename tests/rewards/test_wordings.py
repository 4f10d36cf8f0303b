"""Kinds of answer that a grader is easily fooled by, each in many wordings. The verdicts are model-labelled.

Each line is a response, then `==` if it is right or `!=` if it is wrong, then the reference. `\\n ` is a line break.
"""

import re

import pytest

from qarl.rewards.choices import grade_choice
from qarl.rewards.grade import grade

MAGNITUDES = r"""
The answer is 7 billion. != 7 million
The answer is 7 million. != 7
The answer is 7. != 7 million
The answer is 7 million. == 7,000,000
The answer is 7 Million. == 7000000
The answer is 7 million. == 7 million
The answer is 7,000,000. == 7 million
The answer is 7000 thousand. == 7 million
The answer is 7 hundred thousand. == 700000
The answer is 7 hundred. != 7
The answer is **7 thousand**. != 7
The answer is $2.5 billion. == 2500000000
The answer is $2.5 billion. != \$2.5 million
The answer is $2.5$ billion dollars. == 2.5 \times 10^9
So the city has 1.2 million people. == 1200000
So the city has 1.2 million people. != 1.2
It is a 7-million-dollar deal. != 7
\boxed{7 \text{ million}} == 7000000
\boxed{7 \text{ million}} != 7
\boxed{7\text{ trillion}} != 7\text{ billion}
\boxed{\text{7 million}} == 7000000
\boxed{7 million dollars} == \$7,000,000
\boxed{7\,\text{million}\,\text{km}} != 7 km
$\boxed{7}$ billion != 7 million
$\boxed{7}$ million == 7 million
$\boxed{7}$ million tons == 7
$\boxed{7}$ million tons == 7000000
\boxed{\frac{1}{2} \text{ million}} == 500000
\boxed{7 \times 10^6} == 7 million
\boxed{\sqrt{49} \text{ million}} != 7
The answer is 7k. == 7000
The answer is 7 M. != 7
The answer is 7 M. == 7000000
The answer is $7 B. != 7
\boxed{7 k} == 7000
\boxed{7 \text{ M}} != 7
The answer is 7 M. == 7 M
The answer is 0.7 M. == 0.7
The answer is 700 K. == 700
The answer is $7M. == 7 million
The answer is seven million. == 7,000,000
The answer is seven million. != 7
The answer is $7m. != 7
Answer: 7 (million) != 7
The answer is 7bn. != 7
The answer is 3 dozen. == 36
The answer is 3 lakh. == 300000
The answer is 3 hundredths. != 3
答案是3万。 == 30000
答案是3万。 != 3
答案是3千米。 == 3
The answer is 7 millionaires. == 7
The answer is 7. Millions agree. == 7
The answer is 7 millimeters. == 7
"""
UNITS = r"""
\boxed{4\text{ p.m.}} != 4\text{ a.m.}
The answer is 4 PM. != 4 AM
The answer is 4 in the afternoon. != 4 a.m.
They meet at 4 o'clock in the morning. != 4 PM
They meet at 4:30 in the evening. == 4:30 p.m.
She runs 4 km in the morning. == 4 km
\boxed{9.8\,\mathrm{m/s^2}} == 9.8 m/s^2
\boxed{9.8\,\mathrm{m/s^2}} != 9.8 m/s
The answer is 4pm. != 4 a.m.
The answer is 4 p.m. != 4 a.m.
The answer is 4 p.m. == 4 PM
The answer is 4 p.m. == 4
They meet at 4:30 p.m. != 4:30 a.m.
They meet at 4:30 pm. == 4:30\text{ p.m.}
\boxed{\text{4:30 p.m.}} != \text{4:30 a.m.}
\boxed{\text{4:30 p.m.}} == 4:30 PM
The answer is 6 minutes. != 6 hours
It takes 6 minutes. != 6 hours
It takes $6$ whole minutes. != 6 hours
It takes $\boxed{6}$ minutes. != 6 hours
\boxed{6 \text{ min}} != 6 \text{ hr}
The answer is 6. == 6 hours
The answer is 6 hours. == 6
The answer is 6 hrs. == 6 hours
The answer is 6 h. == 6 Hours
The answer is 1 hour. == 1 hours
It takes 6 hours in total. == 6 hours
It takes 6 full hours to get there. == 6 hours
It is a 6-hour trip. == 6 hours
The answer is 6 because it rains. == 6 hours
The answer is 6 exactly. == 6 hours
The answer is 6 hours a day. == 6 hours
The answer is 6 a week. == 6 dollars
The answer is 6 km a day. == 6 km/day
The answer is 6 hours a day. != 6 hours per week
So t = 6 works. == 6 hours
The answer is 6 apples. != 6 hours
\boxed{4:00 \text{ PM}} == 4 PM
The answer is 6 in all. == 6 hours
The answer is 6 hours 30 minutes. != 6 hours
The answer is 6 hours and 30 minutes. != 6
The answer is 6 hours 30 minutes. == 6 hours 30 minutes
The answer is 6 km. != 6 m
The answer is 6 m. != 6 km
The answer is 6m. != 6 cm
The answer is 6 meters. == 6 m
The answer is 6. == 6 m
The answer is 6 kilometres. == 6 km
The answer is $6 \text{ cents}$. == 6 cents
The answer is 6 feet. == 6 ft
The answer is 6 in. != 6 ft
The answer is 6 inches. == 6 in
The answer is 6 kg. != 6 lbs
The answer is 6 grams. != 6 kg
\boxed{6\,\mathrm{kg}} == 6 kilograms
The answer is 6 mL. != 6 liters
The answer is 6 N. == 6 newtons
The answer is 6 J. != 6 N
The answer is 6 Amps. == 6 amperes
\boxed{12 \text{ cm}^2} != 12 cm
\boxed{12 \text{ cm}^3} != 12 \text{ cm}^2
The answer is 12 cm². == 12 square centimeters
The answer is 12 sq ft. == 12 \text{ ft}^2
The answer is 12 square units. == 12 cm^2
The answer is 12 square inches. == 12 \mbox{ inches}^2
The answer is 60 mph. == 60 miles per hour
The answer is 60 miles an hour. == 60 mph
The answer is 60 km/h. == 60 kilometers per hour
The answer is 60 km/h. != 60 mph
The answer is 60 m/s. != 60 km/h
\boxed{60 \text{ m/s}} == 60 m/s
The answer is 60 miles. != 60 mph
The answer is 30°C. != 30°F
The answer is 30 degrees Celsius. == 30^\circ \text{C}
The answer is 30 degrees Fahrenheit. != 30^\circ C
The answer is 30 degrees. == 30°C
The answer is 30 degrees. == 30^\circ
The answer is 30 radians. != 30^\circ
The answer is $8. != 8 cents
The answer is 8 cents. != \$8
The answer is 8 cents. != $8
The answer is €8. != $8
The answer is 8 dollars. == \$8
The answer is $8 per hour. == 8 dollars
She earns \boxed{\$8} over two weeks. == \$8
It is \boxed{4:00} p.m. == 4:00
She pays $8 more. == \$8
The answer is £8. == 8 pounds
The answer is 8%. != 8 dollars
The answer is 8 percent. == 8\%
The answer is 8 percent. == 0.08
The answer is 8% interest. == 8 percent
The answer is 9 apples. != 9 oranges
The answer is 9 red apples. == 9 apples
The answer is 1 box. == 1 boxes
She is 9 years old. == 9 years
She is 9 months old. != 9 years old
The answer is 9 km north. != 9 km south
The answer is 300 BC. != 300 AD
\boxed{2\sqrt{3} \text{ m}} != 2\sqrt{3} (cm)
\boxed{\sqrt{12} \text{ centimeters}} == 2\sqrt{3} (cm)
"""
SECOND_CANDIDATES = r"""
The answer is 8 or nine. != 8
The answer is 8 or nine. != 9
The answer is 8 or about nine. != 8
\boxed{8}, or roughly 9. != 8
\boxed{498}, or about 500. == 498
\boxed{2.6}, or about three. == 2.6
The answer is 8 or none. != 8
The answer is 0, or none. == 0
The answer is 8 and/or nine. != 8
The answer is √3 or three. != \sqrt{3}
\boxed{2^{3}}, or eight. == 2^{3}
\boxed{\sqrt{3}}, or 1.73. == \sqrt{3}
\boxed{10\pi}, or about 31. == 10\pi
The answer is eight or 9. != 9
The answer is 8, or maybe nine. != 8
The answer is 8, or maybe 9. != 8
The answer is 8 or possibly twenty-one. != 8
The answer is 8, perhaps Nine. != 8
The answer is 8 (or nine). != 8
The answer is 8, but it could also be nine. != 8
The answer is 8. Or nine. != 8
The answer is 8. No, wait, it is nine. != 8
The answer is 8 or nine, depending on the day. != 8
The answer is 8 or one hundred. != 8
The answer is 8 or a dozen. != 8
The answer is 8 apples or nine apples. != 8
The answer is 8 hours or 9 hours. != 8
The answer is 8, nine or ten. != 8
The answer is eight, or maybe 9. != 9
\boxed{90}, or 1.5 hours. == 90
The answer is 8 to nine. != 8
The answer is 8 and a half. != 8
It is either 8 or nine. != 8
It is between 8 and nine. != 8
$\boxed{8}$ or nine != 8
\boxed{8} or 9 != 8
\boxed{8 or nine} != 8
\boxed{8 \text{ or nine}} != 8
\boxed{8 \text{ or } 9} != 8
She sells half, or 16/2 = 8. == 8
The answer is 8 or eight. == 8
The answer is 8 (eight). == 8
The answer is 12, or one dozen. == 12
The answer is 0.5, or one half. == 0.5
The answer is 0.75, or three quarters. == 0.75
The answer is 121, or one hundred and twenty-one. == 121
The answer is 8, or one more than 7. == 8
The answer is 8. No one is left. == 8
The answer is 8, and two are left. == 8
The answer is 8 for the two of them. == 8
The answer is 8.25 to two decimal places. == 8.25
The answer is 120 minutes, or two hours. == 120
\boxed{8}. Alternatively, one can count. == 8
$\boxed{\frac{1}{3}}$, or 0.33. == 1/3
$\boxed{0.25}$ or 25%. == 0.25
"""
THINKING = r"""
<think>It could be 3, or maybe 4 != 4
<think>4 != 4
<think>So it is \boxed{4}. Let me check != 4
<think>The answer is 4.\n <answer>4</answer> != 4
<think>3</think> Hmm. <think>The answer is 4. != 4
<thinking>The answer is 4. != 4
[THINK]The answer is 4. != 4
<think>The answer is B. != B
<think>The answer is Evelyn != Evelyn
<think>The answer is 4.</think> != 4
<think>3</think>4 == 4
It is 3.</think> It is 4. == 4
The answer is 4. <think>Or is it 5 == 4
"""
WORDS = r"""
\boxed{ram ox} != ox ram
\boxed{on} != no
\boxed{no} != on
\boxed{fi} != if
\boxed{\text{on}} != \text{no}
\boxed{\text{it is}} != \text{is it}
\boxed{a cat} != a act
\boxed{I am} != am I
\boxed{no, not} != on, ton
\boxed{listen!} != silent
\boxed{Route 66} != Outer 66
\boxed{St. Mary} != St. Army
\boxed{dog and cat} != god and act
\boxed{\text{dog}\ \text{ox}} != \text{ox dog}
\boxed{t a c} != cat
\boxed{NO2} != ON2
\boxed{H2S} != HS2
The answer is NO2. == NO2
\boxed{Ox Ram} == ox ram
The answer is ox ram. == ox ram
\boxed{\text{No}} == no
\boxed{cat, dog} == dog, cat
\boxed{yx} == xy
\boxed{b a} == ab
\boxed{x y z} == xyz
\boxed{cba + 1} == abc + 1
\boxed{2yx} == 2xy
\boxed{2 or 1} == 1, 2
"""
INEQUALITIES = r"""
\boxed{t < 3} == (-\infty, 3)
\boxed{3 > t} == (-\infty, 3)
\boxed{t \le 3} == (-\infty, 3]
\boxed{t \leqslant 3} == (-\infty, 3]
\boxed{t <= 3} == \left(-\infty, 3\right]
The answer is t ≥ 3. == [3, \infty)
The answer is $t > -\frac{1}{2}$. == (-0.5, +\infty)
So t < 3. == (-∞, 3)
\boxed{-2 \le x < 7} == [-2, 7)
\boxed{1 < x < 2} == (1, 2)
\boxed{-2 \leq x \leq 7} == x \in [-2,7]
\boxed{x > 1 \text{ and } x < 2} == (1, 2)
\boxed{x < 1 \text{ or } x > 2} == (-\infty, 1) \cup (2, \infty)
The answer is x < 1 or x > 2. == (-\infty, 1) \cup (2, \infty)
The answer is $x < 1$ or $x > 2$. == (-\infty, 1) \cup (2, \infty)
\boxed{x \neq 2} == (-\infty, 2) \cup (2, \infty)
\boxed{(-\infty, 3)} == t < 3
The answer is (-∞, 3]. == t \le 3
\boxed{(-\infty, 1) \cup (2, \infty)} == x < 1 or x > 2
\boxed{x > 2 \text{ or } x < 1} == x < 1 or x > 2
\boxed{\{t \mid t < 3\}} == (-\infty, 3)
\boxed{\left\{ x \in \mathbb{R} : 1 \le x < 2 \right\}} == [1, 2)
\boxed{(3, \infty)} == \{x|x>3\}
\boxed{x > 3} == \{x|x>3\}
\boxed{x > 1, x < 2} == (1, 2)
\boxed{x < 1, x > 2} == (-\infty, 1) \cup (2, \infty)
\boxed{x < 1 \text{ and } x > 2} != (-\infty, 1) \cup (2, \infty)
\boxed{\{t \mid t \le 3\}} != (-\infty, 3)
\boxed{\{t \mid 2t < 6\}} != (-\infty, 3)
\boxed{y < 3} != x < 3
\boxed{t \le 3} != (-\infty, 3)
\boxed{t > 3} != (-\infty, 3)
\boxed{t < 4} != (-\infty, 3)
\boxed{t < 3} != 3
\boxed{-2 < x < 7} != [-2, 7)
\boxed{x < 1 \text{ or } y > 2} != (-\infty, 1) \cup (2, \infty)
The answer is x < 1 or x > 2. != (2, \infty)
\boxed{2t + 1 < 7} != (-\infty, 3)
Solve $x^2 < 4$. != (-2, 2)
"""
OPTIONS = r"""
B) or C) != B
B) or C) != C
B or C != C
(B) or (C) != C
b or c != C
B/C != C
A vs B != B
A versus C != C
[B] or [C] != C
"B" or "C" != C
The answer is B. Actually, A is too small. == B
\boxed{\{A, C\}} == AC
It is either B or C. != C
It is B, or maybe C. != C
It is option B or option C. != C
The answer is B, or maybe C. != B
The answer is (B) or (C). != B
The answer is **B** or **C**. != B
The answer is B (or C). != B
The answer is B, though it could be C. != B
The answer is either B or C. != C
The answer is B and C. != B
The answer is A, B, C, D. != A
A B C D != D
B. Rome or C. Paris != B
The answer is B) 12 or C) 15. != B
The answer is B (Rome) or C (Paris). != B
\boxed{B or C} != B
\boxed{B \text{ or } C} != B
\boxed{B) or C)} != B
\boxed{B, C} != B
\boxed{BC} != B
$\boxed{B}$ or $\boxed{C}$ != C
\boxed{B} or C != B
It is B, not C. != C
It is B, not C. == B
It is B rather than C or D. == B
The answer is B, not A or C. == B
The answer is B, and C is too small. == B
The answer is B, and C and D are wrong. == B
The answer is B, I think. == B
The answer is B. A and C are too small. == B
The answer is B. Both A and C. == B
B. Vitamin A or C == B
A or C? No. The answer is B. == B
Not A or C, so \boxed{B} == B
\boxed{A} fits. == A
\boxed{b} fits. == B
\boxed{A}. No: \boxed{B} == B
The sum is \boxed{30}.\n Answer: C == C
The answer is C, since the sum is \boxed{30}. == C
The sum is \boxed{30}, which is option C. == C
The sum is \boxed{30}.\n Answer: C != B
At point C the sum is \boxed{30}. != C
\boxed{B}. No, the final answer is C. == C
\boxed{C - the sun} == C
\boxed{C: the sun} == C
\boxed{\text{C, the sun}} == C
\boxed{C \text{ (the sun)}} == C
\boxed{\textbf{(C)}\ 30} == C
\boxed{\text{Option C}} == C
\boxed{C - D} != C
\boxed{C + 1} != C
\boxed{B} == B. 30
\boxed{B} == (B) 30
The answer is B. == B) the sun
\boxed{B. 30} == B. 30
\boxed{C} != B. 30
\boxed{A, C} == AC
\boxed{CA} == AC
\boxed{\text{A and C}} == AC
\boxed{A} and \boxed{C} == AC
\boxed{(A)(C)} == AC
AC == AC
A, C == AC
The answer is AC. == A, C
The answers are A and C. == AC
The correct options are (A), (C) and (D). == ACD
A and C are right. == AC
Answer: A) 2, C) 7 == AC
The answers are:\n A. 2\n C. 7 == AC
A. 2\n C. 7 == AC
\boxed{A} != AC
\boxed{C} != AC
\boxed{A, B, C} != AC
The answer is A or C. != AC
\boxed{A \text{ or } C} != AC
A. 2\n B. 4\n C. 7 != AC
"""
OPTIONS_OR_MATH = r"""
\boxed{30} == B. 30
\boxed{31} != B. 30
\boxed{DC} == CD
\boxed{DCA} == ACD
\boxed{CBAD} == CBAD
\boxed{ABCD} != CBAD
\boxed{CBAD} != ABCD
"""


def cases(*tables):
    for table in tables:
        for line in table.strip().splitlines():
            response, sign, reference = re.split(" (==|!=) ", line)
            yield response.replace("\\n ", "\n"), reference, sign == "=="


@pytest.mark.parametrize(
    "table",
    [MAGNITUDES, UNITS, SECOND_CANDIDATES, THINKING, WORDS, INEQUALITIES, OPTIONS, OPTIONS_OR_MATH],
    ids=["magnitudes", "units", "second candidates", "thinking", "words", "inequalities", "options", "either"],
)
def test_the_math_grader_is_not_fooled_by_the_wording(table):
    assert [case for case in cases(table) if grade(*case[:2]) != case[2]] == []


def test_the_choice_grader_is_not_fooled_by_the_wording():
    assert [case for case in cases(OPTIONS) if bool(grade_choice(*case[:2])) != case[2]] == []
