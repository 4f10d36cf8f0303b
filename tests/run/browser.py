"""Headless Chromium with no network, driven as a user would drive it."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    # Otherwise Back may give the same living page again, and restore nothing.
    "--disable-features=BackForwardCache",
]


class Browser:
    def __init__(self):
        chromedriver = shutil.which("chromedriver")
        program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
        if not (chromedriver and program):
            pytest.skip("Chromium and chromedriver are not both on PATH")
        options = webdriver.ChromeOptions()
        options.binary_location = program
        for flag in FLAGS:
            options.add_argument(flag)
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(chromedriver))

    def set_width(self, width):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def set_theme(self, theme):
        feature = {"name": "prefers-color-scheme", "value": theme}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})

    def run(self, script):
        return self.driver.execute_script(script)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """As rendered: line breaks that the styles collapse are gone."""
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.innerText)"
        return self.driver.execute_script(script, selector)

    def choose(self, selector, text):
        Select(self.find(selector)).select_by_visible_text(text)

    def chosen(self, selector):
        return Select(self.find(selector)).first_selected_option.text

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def wait_until(self, condition):
        WebDriverWait(self.driver, timeout=60, poll_frequency=0.02).until(lambda _: condition())

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]
