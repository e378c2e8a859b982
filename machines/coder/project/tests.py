import unittest

from src.shipping import shipping


class Shipping(unittest.TestCase):
    def test_a_small_order_pays(self):
        self.assertEqual(shipping(49), 5)

    def test_an_order_of_50_is_free(self):
        self.assertEqual(shipping(50), 0)
