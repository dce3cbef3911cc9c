from django.db import models
from django.db.models.functions import Now


class Row(models.Model):
    number = models.IntegerField()
    at = models.DateTimeField(db_default=Now())
