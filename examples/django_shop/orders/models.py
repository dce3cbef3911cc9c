from django.db import models


class Order(models.Model):
    email = models.EmailField()
    total = models.PositiveIntegerField()
    language = models.CharField(max_length=10, default="en")
    status = models.CharField(max_length=20, default="placed")


class Invoice(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
    amount = models.PositiveIntegerField()
