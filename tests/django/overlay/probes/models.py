from django.db import models
from django.db.backends.signals import connection_created
from django.dispatch import receiver


class Row(models.Model):
    what = models.TextField()
    number = models.IntegerField(null=True)
    details = models.JSONField(default=dict)
    at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ("-what",)


class Child(models.Model):
    row = models.ForeignKey(Row, models.CASCADE)


@receiver(connection_created)
def set_region(connection, **_):
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SET app.region = 'north'")
