from django.contrib import admin
from django.urls import include, path

from celerybus.django.dashboard import dashboard_urls
from orders import views

urlpatterns = [
    path("admin/", admin.site.urls),
    path("bus/", include(dashboard_urls())),
    path("orders/", views.place_order),
]
